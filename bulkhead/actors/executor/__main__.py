import gc

gc.disable()  # torch's import makes much for the collector to scan, and no garbage

from bulkhead.actors.executor.actor import EXECUTOR  # noqa: E402

gc.freeze()
gc.enable()
EXECUTOR.main()
