"""Experiment trackers and the Hugging Face Hub, through their own packages.

The native code runs `_integrations.py SERVICE`, and the two exchange lines of JSON. The first reply
says whether the package and the login are there. Each request, `{"method", "arguments"}`, then
calls a method of the service's class. Every method but `log` is answered with `{"result"}`. Any
failure is answered with `{"error", "cure"}`, and ends the process.

This file also runs without the rest of the package, so it imports nothing from it.
"""

import importlib
import importlib.util
import json
import os
import re
import shlex
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

DEFAULT_PROJECT = "kbit"
#: Entries of the log, each with a `step` and its `values` by tag.
Entries = list[dict[str, Any]]


class RefusalError(Exception):
    """The arguments are the cause and the cure."""


def one_line(failure: Exception) -> str:
    return " ".join(str(failure).split())[:500] or type(failure).__name__


def install_command(package: str) -> str:
    python = shlex.quote(sys.executable)
    is_managed = Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists()
    if is_managed and sys.prefix == sys.base_prefix:
        return (
            f"{python} -m venv ~/.kbit-python && ~/.kbit-python/bin/pip install {package} && "
            "export KBIT_PYTHON=~/.kbit-python/bin/python"
        )
    if importlib.util.find_spec("pip") is None:
        return f"uv pip install --python {python} {package}"
    return f"{python} -m pip install {package}"


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as failure:
        cure = f"install it with: {install_command(package)}"
        raise RefusalError(
            f"the package {package} is missing or broken ({failure})", cure
        ) from None


class Mlflow:
    """The client is used directly, since `start_run` would record the user, paths and commits."""

    def __init__(self) -> None:
        self.mlflow = require("mlflow")

    def start(self, project: str, name: str, run_id: str, config: dict[str, Any]) -> Any:
        self.client = self.mlflow.MlflowClient()
        is_resumed = self.exists(run_id)
        if is_resumed:
            self.client.update_run(run_id, status="RUNNING")
        else:
            run = self.client.create_run(self.experiment_id(project), run_name=name or None)
            run_id = run.info.run_id
            params = [self.mlflow.entities.Param(key, str(value)) for key, value in config.items()]
            self.client.log_batch(run_id, params=params)
        self.run_id = run_id
        # A database's address may hold a password.
        store = re.sub(r"//[^/]*@", "//", self.client.tracking_uri)
        place = f"the run {self.client.get_run(run_id).info.run_name} in {store}"
        return {"id": run_id, "is_resumed": is_resumed, "place": place}

    def exists(self, run_id: str) -> bool:
        try:
            return bool(run_id) and self.client.get_run(run_id).info.lifecycle_stage == "active"
        except self.mlflow.MlflowException as failure:
            if failure.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def experiment_id(self, project: str) -> Any:
        if not project and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        name = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        found = self.client.get_experiment_by_name(name)
        return found.experiment_id if found else self.client.create_experiment(name)

    def log(self, entries: Entries) -> None:
        now = int(1000 * time.time())
        metrics = [
            self.mlflow.entities.Metric(re.sub(r"[^\w/-]", "_", tag), value, now, entry["step"])
            for entry in entries
            for tag, value in entry["values"].items()
        ]
        if metrics:
            self.client.log_batch(self.run_id, metrics=metrics)

    def finish(self, status: str) -> None:
        statuses = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
        self.client.set_terminated(self.run_id, statuses[status])


class Wandb:
    def __init__(self) -> None:
        self.wandb = require("wandb")
        # By default, W&B uploads the command line, paths, the git state and the terminal's output.
        self.settings = self.wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self.is_online = self.wandb.setup().settings.mode in ("online", "run", "shared")
        if self.is_online and not self.wandb.login(prompt=False):
            raise RefusalError(
                "you are not logged in", "run `wandb login`, or set WANDB_MODE=offline"
            )

    def start(self, project: str, name: str, run_id: str, config: dict[str, Any]) -> Any:
        self.run = self.wandb.init(
            project=project or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            name=name or None,
            id=run_id or None,
            resume="allow" if run_id else None,
            config=config,
            allow_val_change=True,
            settings=self.settings,
        )
        # W&B's own step cannot go back, as that of a run does when it resumes after a crash.
        self.run.define_metric("train/global_step")
        self.run.define_metric("*", step_metric="train/global_step")
        is_resumed = bool(self.run.resumed if self.is_online else run_id)
        place = self.run.url if self.is_online else str(Path(self.run.dir).parent)
        return {"id": self.run.id, "is_resumed": is_resumed, "place": place}

    def log(self, entries: Entries) -> None:
        for entry in entries:
            self.run.log({**entry["values"], "train/global_step": entry["step"]})

    def finish(self, status: str) -> None:
        self.run.finish(exit_code={"finished": 0, "interrupted": 255, "failed": 1}[status])


class Trackio:
    """Trackio resumes a run by its name, so that is the id."""

    def __init__(self) -> None:
        self.trackio = require("trackio")

    def start(self, project: str, name: str, run_id: str, config: dict[str, Any]) -> Any:
        project = project or os.environ.get("TRACKIO_PROJECT") or DEFAULT_PROJECT
        options = {"config": config, "private": True, "auto_log_gpu": False, "auto_log_cpu": False}
        try:
            self.run = self.trackio.init(project, name=run_id or None, resume="must", **options)
            is_resumed = True
        except ValueError:
            self.run = self.trackio.init(project, name=name or None, **options)
            is_resumed = False
        place = (
            f"the run {self.run.name}; see it with: trackio show --project {shlex.quote(project)}"
        )
        return {"id": self.run.name, "is_resumed": is_resumed, "place": place}

    def log(self, entries: Entries) -> None:
        for entry in entries:
            self.run.log(entry["values"], step=entry["step"])

    def finish(self, status: str) -> None:
        self.trackio.finish()


class Hub:
    #: An earlier model's weights could be loaded in place of new ones that are sharded otherwise.
    WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    LOGIN = "run `hf auth login` with a token that can write, or set HF_TOKEN"

    def __init__(self) -> None:
        self.hub = require("huggingface_hub")
        self.api = self.hub.HfApi()
        if self.hub.get_token() is None:
            raise RefusalError("you are not logged in", self.LOGIN)

    def check(self, repository: str) -> Any:
        self.hub.utils.validate_repo_id(repository)
        user = self.api.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise RefusalError("your token can only read", self.LOGIN)
        if "/" not in repository:
            repository = f"{user['name']}/{repository}"
        try:
            return {"id": repository, "is_public": not self.api.model_info(repository).private}
        except self.hub.errors.RepositoryNotFoundError:
            owners = [user["name"], *(group["name"] for group in user.get("orgs", []))]
            if repository.partition("/")[0].lower() not in map(str.lower, owners):
                raise RefusalError(
                    f"you can create repositories only under {', '.join(owners)}", ""
                ) from None
            return {"id": repository, "is_public": False}

    def upload(
        self,
        repository: str,
        private: bool,
        folder: str,
        names: list[str],
        message: str,
        shows_progress: bool,
    ) -> str:
        if shows_progress:
            os.dup2(STANDARD_ERROR, 2)
        try:
            return self.commit(repository, private, folder, names, message)
        except Exception as failure:
            beside_python = Path(sys.executable).with_name("hf")
            words = [str(beside_python) if beside_python.exists() else "hf", "upload"]
            words += [repository, folder, ".", *(["--private"] if private else [])]
            for name in names:
                words += ["--include", f"{name}/*" if Path(folder, name).is_dir() else name]
            raise RefusalError(one_line(failure), f"try again with: {shlex.join(words)}") from None

    def commit(
        self, repository: str, private: bool, folder: str, names: list[str], message: str
    ) -> str:
        url = self.api.create_repo(repository, private=private, exist_ok=True)
        paths = [
            path for name in names for path in (Path(folder, name), *Path(folder, name).rglob("*"))
        ]
        files = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
        operations = [self.hub.CommitOperationAdd(name, path) for name, path in files.items()]
        if any(map(self.WEIGHTS.fullmatch, files)):
            earlier = filter(self.WEIGHTS.fullmatch, self.api.list_repo_files(repository))
            operations += [self.hub.CommitOperationDelete(n) for n in earlier if n not in files]
        self.api.create_commit(repository, operations, commit_message=message)
        return str(url)


SERVICES = {"mlflow": Mlflow, "wandb": Wandb, "trackio": Trackio, "hub": Hub}
STANDARD_ERROR = os.dup(2)


def main() -> int:
    replies = os.fdopen(os.dup(1), "w")
    requests = os.fdopen(os.dup(0), encoding="utf-8")
    # The packages may neither read the requests, nor write over the replies or the progress bar.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nowhere, descriptor)

    def reply(**fields: Any) -> None:
        print(json.dumps(fields), file=replies, flush=True)

    try:
        service = SERVICES[sys.argv[1]]()
        reply(result=None)
        for request in map(json.loads, requests):
            result = getattr(service, request["method"])(**request["arguments"])
            if request["method"] != "log":
                reply(result=result)
    except RefusalError as refusal:
        reply(error=refusal.args[0], cure=refusal.args[1])
    except Exception as failure:
        reply(error=one_line(failure))
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
