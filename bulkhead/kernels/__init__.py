"""Plain functions on tensors.

Each module in `fused` (Triton) has a twin in `reference` (PyTorch) with the same functions. The
reference documents them, and is what the others are tested against. The CPU runs `native` (C) where
it can, and the reference elsewhere.
`fused.products` holds what the fused routing, experts and FP8 products share.
"""
