import gc

from bulkhead.actors.scheduler.actor import SCHEDULER

# No full collections: one takes over 100 ms with a large prefix tree, and stalls every stream.
# It would find nothing there, since a node's links are cut when it leaves the tree.
gc.set_threshold(*gc.get_threshold()[:2], 2**31 - 1)
SCHEDULER.main()
