"""The actor that decides what each step computes, and which pages hold it."""
