"""Trading at the newest bar: sessions, holdings, paper accounts and broker accounts."""
