"""Internal: the code that runs at a hospital, from its policy and ledger to its processes."""
