"""Tables of results, with seeds, intervals and paired tests."""
