"""The fault trials. A `trial` runs `writers` and an `app` on a `system`, causes `faults`, and then runs `checks`."""
