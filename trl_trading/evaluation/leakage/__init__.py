"""The audit for look-ahead."""
