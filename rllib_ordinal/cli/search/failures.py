"""Says in a line or two why a trial failed."""

import re
import sysconfig
import traceback
from pathlib import Path

from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError
from ray.tune.experiment import Trial

from rllib_ordinal.errors import OrdinalError

_FRAME = re.compile(r'^ +File "(.+)", line (\d+).*\n(?:    .*\n)*', re.M)
_DECORATION = re.compile(r"^(\x1b.*|[ ~^]*)\n|\x1b.*", re.M)  # Ray's headings, carets and gaps
_LIBRARIES = (*map(sysconfig.get_path, ["purelib", "stdlib"]), str(Path(__file__).parents[2]))


def last_error(trial: Trial) -> BaseException:
    """Tune keeps the errors that a worker raised as objects, and its own as text."""
    if pickled := trial.pickled_error_file:
        return cloudpickle.loads(Path(pickled).read_bytes())
    return RayError(Path(trial.error_file).read_text(encoding="utf-8"))


def cause(error: BaseException) -> str:
    """The error that a worker raised, and the last line of the user's code on the way to it."""
    raised = error
    while isinstance(raised, RayTaskError):
        raised = raised.cause
    if isinstance(raised, OrdinalError):
        message = str(raised)
    elif raised.args and not isinstance(raised, RayError):
        message = "".join(traceback.format_exception_only(raised))
    else:  # an actor that died, or RLlib's bare `raise RuntimeError from error`: Ray's own account
        message = _DECORATION.sub("", _FRAME.sub("", str(error)))
    frames = _FRAME.findall(str(error))  # a traceback does not travel as an object
    own = [at for at in frames if not at[0].startswith((*_LIBRARIES, "python/ray", "<"))]
    return message.strip() + "".join(f"\n  at {file}:{line}" for file, line in own[-1:])
