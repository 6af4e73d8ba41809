"""Trading at the newest bar: sessions, holdings and paper accounts."""
