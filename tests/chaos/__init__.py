"""`writers` feed an `app` in a `world` that suffers `faults`. A `trial` runs them, and an `inquest` counts the cost."""
