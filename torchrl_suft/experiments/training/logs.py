"""Writes a run's rows to its CSV files, and to TensorBoard or Weights & Biases."""

from collections.abc import Sequence

from torchrl.record.loggers import get_logger

from torchrl_suft.experiments.storage.run import Run


class RunLogger:
    def __init__(self, run: Run, logger_type: str | None) -> None:
        self._run, self._logger = run, None
        if logger_type:
            name, directory = "-".join(run.directory.parts[-4:]), str(run.directory / logger_type)
            wandb_kwargs = {"project": "torchrl-suft", "reinit": "create_new"}
            self._logger = get_logger(logger_type, directory, name, wandb_kwargs=wandb_kwargs)
            if logger_type == "wandb":
                self._logger.log_hparams({**run.settings.as_dict(), "seed": run.seed})

    def append(self, log_name: str, rows: Sequence[tuple[float, ...]]) -> None:
        if rows:
            self._run.append(log_name, rows)
        if self._logger:
            for step, *values in rows:
                for name, value in zip(self._run.columns[log_name], values, strict=True):
                    self._logger.log_scalar(name, value, step)

    def close(self) -> None:
        if self._logger:
            self._logger.close()
