from bulkhead.gateway.actor import GATEWAY

GATEWAY.main()
