from bulkhead.actors.scheduler.actor import SCHEDULER, forgo_full_collections

forgo_full_collections()
SCHEDULER.main()
