"""The actor that owns the connections, and the record of what each client has been given.

```text
wire → http → routes → completions, generate → ledger ⇄ tokenizer
  ↑                                              │
  └───────────────── replies ←───────────────────┘
```

`orders`, `ledger` and `witness` know no HTTP and do no I/O.
"""
