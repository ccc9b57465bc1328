"""The one forward and the one backward of the experts: plan, then dispatch, experts and combine for each chunk."""
