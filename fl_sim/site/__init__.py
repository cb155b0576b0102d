"""Internal: all that runs at a hospital, from its policy and ledger to its node and worker."""
