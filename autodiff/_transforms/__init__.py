"""What users apply to a function: `grad` and its kin, `primitive` and `check_grads`."""
