"""What a request may ask of its logits: an object for each feature.

None keeps state on the device. Each works from the row tables, so none has anything to rebuild
after a preemption or a takeover, and a step in which nobody asks for it does not pay for it.
"""
