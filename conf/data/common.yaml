valid_start: null  # the start of the validation period; null is at 60% of the bars
test_start: null   # the start of the test period; null is at 80% of the bars
index: null        # a price file to show as one more baseline
features: []       # columns of the data that the policy sees
trusted: []        # columns, or actions, that you vouch for, so that the audit's suspicion does not withhold an edge
