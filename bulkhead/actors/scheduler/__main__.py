from bulkhead.actors.scheduler.actor import SCHEDULER

SCHEDULER.main()
