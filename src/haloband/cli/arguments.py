"""What commands share: steps, and a flag for each of a job's options."""

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from haloband.planner.options import Options

if TYPE_CHECKING:
    from haloband.pipeline import Pipeline

Command = TypeVar("Command", bound=Callable[..., Any])

Source = Annotated[str, typer.Argument(help="A path or an s3:// URL.")]
Steps = Annotated[
    list[str],
    typer.Argument(
        help="op, op:name=value,name=value, or a file such as steps.json or model.onnx.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PIPELINE_FILES = (".json", ".onnx")


def with_options(*only: str) -> Callable[[Command], Command]:
    """Gives a command that takes `**options` a flag for each option, or for `only` these.

    Values stay text, for `parse_options` to judge as it does those from Python and HTTP.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        for name in only or Options.model_fields:
            field = Options.model_fields[name]
            is_switch = field.annotation is bool
            spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
            flag = typer.Option(
                *spellings, help=field.description, metavar=None if is_switch else "VALUE"
            )
            kind: Any = bool if is_switch else str | None
            parameters.append(
                inspect.Parameter(
                    name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=False if is_switch else None,
                    annotation=Annotated[kind, flag],
                )
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


@contextmanager
def loading() -> Iterator[None]:
    """Libraries make objects that last, and searching them for garbage takes a tenth of a start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def read_pipeline(steps: Sequence[Any], folder: Path = Path()) -> "Pipeline":
    """The files that steps name are found in `folder`."""
    from haloband.pipeline import Pipeline
    from haloband.planner.steps import StepLike, parse_step

    found: list[StepLike] = []
    for step in steps:
        names_file = isinstance(step, str) and Path(step).suffix.lower() in PIPELINE_FILES
        # `onnx:model=net.onnx` also ends like a file.
        if names_file and "=" not in step.partition(":")[2]:
            found += Pipeline.load(folder / step).steps
        else:
            parsed = parse_step(step)
            files = {name: str(folder / file) for name, file in parsed.files().items()}
            found.append(parsed.model_copy(update=files))
    return Pipeline(found)
