"""What actors say to each other, and the configuration they share.

Commands are named in the imperative and facts in the past tense. `inboxes` has the closed union
that each actor accepts. Nothing here imports from the rest of Bulkhead.
"""
