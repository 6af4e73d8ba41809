valid_start: null  # where validation begins; null is at 60% of the bars
test_start: null   # where the test begins; null is at 80%
index: null        # a price file to show as one more baseline
features: []       # columns of the data that the policy sees
