"""Wires the parts of this package to the ledger, the inbox and each other."""

import trio

from bulkhead.gateway.ops import status_page
from bulkhead.gateway.ops.activity import Activity
from bulkhead.gateway.ops.controls import Controls
from bulkhead.gateway.ops.incidents import Incidents
from bulkhead.gateway.ops.info import Info
from bulkhead.gateway.ops.journal import Journal
from bulkhead.gateway.ops.meters import Meters
from bulkhead.gateway.ops.metrics import Metrics
from bulkhead.gateway.ops.probes import Probes
from bulkhead.gateway.ops.reports import Reports
from bulkhead.gateway.ops.tiers import Tiers
from bulkhead.gateway.ops.tokens import Tokens
from bulkhead.gateway.uplink import Uplink
from bulkhead.messages.inboxes import ToGateway
from bulkhead.messages.lifecycle import IncidentsChanged, Launch
from bulkhead.messages.requests import Decoded, Load


class Desk:
    def __init__(self, launch: Launch, uplink: Uplink) -> None:
        config, ledger = launch.config, uplink.ledger
        self.journal = Journal(config.gateway.log_requests, config.parallelism.replicas)
        self._ledger = ledger
        self._probes = Probes(uplink)
        self._meters = ledger.observer = meters = Meters(unmetered=self._probes.name)
        self._activity = activity = Activity(ledger, meters)
        self._incidents = incidents = Incidents()
        self._tiers = tiers = Tiers(config)
        self.routes = [
            *Tokens(config, uplink).routes(),
            *Info(config, ledger, meters, activity).routes(),
            *self._probes.routes(),
            *Reports(launch, ledger, meters, activity, incidents, tiers).routes(),
            *Metrics(config, ledger, meters, activity, incidents, tiers, self.journal).routes(),
            *Controls(config, uplink).routes(),
            *status_page.routes(),
        ]

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._activity.record)
            nursery.start_soon(self.journal.keep_writing)

    def overhear(self, message: ToGateway) -> None:
        """Before the ledger receives it."""
        match message:
            case Decoded():
                self._probes.decoded(message)
            case Load():
                before = self._ledger.replicas.each[message.replica].load
                self._probes.load_changed(before, message)
                self._meters.load_changed(before, message)
            case IncidentsChanged():
                for incident in message.incidents:
                    self._incidents.note(incident)
                    self.journal.note_incident(incident)
            case _:
                self._tiers.overhear(message)
