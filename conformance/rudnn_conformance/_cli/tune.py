"""rudnn tune"""

from rudnn_conformance._cli import options
from rudnn_conformance._workers.processes import CORES, deadline_after


def tune(
    workloads: options.WorkloadsArgument = None,
    device: options.DeviceOption = options.Device.auto,
    profile: options.EffortOption = options.Profile.quick,
    seed: options.OrderOption = 0,
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    junit: options.JunitOption = None,
    workers: options.WorkersOption = CORES,
    time_limit: options.TimeLimitOption = 300,
) -> None:
    """Search for faster launch plans on this GPU, and save them where the planners look.

    The table is the file that RUDNN_PLANS names, else ~/.cache/rudnn/plans.json. Plans that spill, do not fit, or
    overwrite the registers of a wgmma in flight are discarded unrun. The others are checked against the model, then
    timed.
    """
    deadline = deadline_after(time_limit)
    options.require_writable("--junit", junit)

    from rudnn_conformance._performance.tune.command import run_tune

    run_tune(
        workloads or [],
        device=options.chosen_device(device),
        profile=profile.value,
        effort=options.EFFORT[profile],
        seed=seed,
        history=history,
        junit=junit,
        workers=workers,
        deadline=deadline,
    )
