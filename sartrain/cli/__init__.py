"""The `sartrain` command. Each subcommand imports what it needs, so that `--help` is quick."""

from sarprep.utils.terminal import create_app, run_app
from sartrain.cli import evaluation, prediction, training

app = create_app("Train SAR detectors from a sarprep cache, compare them, and run them on whole scenes.")
app.command("fit")(training.fit)
app.command("eval")(evaluation.evaluate)
app.command("predict")(prediction.predict)
app.command("compare")(evaluation.compare)
app.command("audit")(evaluation.audit)
app.command("run")(training.run)
app.command("plot")(evaluation.plot)
app.command("profile")(evaluation.profile)
app.command("export")(training.export)


def main() -> None:
    run_app(app)
