"""The application, and its OpenAPI description."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from haloband.service import problems, schemas
from haloband.service.core import Service
from haloband.service.guard import Guard
from haloband.service.metrics import Observer
from haloband.service.models import Problem
from haloband.service.routes import files, jobs, previews, results, run, site

SUMMARY = "Exact, fast convolution of images too large for one machine's memory."


class Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds what FastAPI cannot see: bodies that are read by hand, and the guard's token."""
        if self.openapi_schema is None:
            document = super().openapi()
            parts = document["components"]
            parts["schemas"] |= schemas.components() | {"Problem": Problem.model_json_schema()}
            parts["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            for path, operations in document["paths"].items():
                for operation in operations.values():
                    operation["security"] = [{"token": []}] if path.startswith("/v1") else []
        return super().openapi()


def make_app(service: Service, token: str) -> FastAPI:
    app = Application(
        title="haloband",
        summary=SUMMARY,
        version=version("haloband"),
        lifespan=service.lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    for router in (run.router, jobs.router, results.router, previews.router, files.router):
        app.include_router(router, responses=problems.documented(400, 401, 403, 422))
    app.include_router(results.links)
    app.include_router(site.router)
    app.mount("/page", StaticFiles(directory=site.PAGE))
    app.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
    problems.install(app)
    app.add_middleware(Guard, service.settings, token)
    app.add_middleware(Observer)
    return app
