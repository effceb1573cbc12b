from queuety_core.errors import QueuetyError


class SynthError(QueuetyError):
    """The stack would not deploy, or would not work once deployed."""

    code = "synth_error"
