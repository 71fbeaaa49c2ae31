"""Who may be preempted, what that costs, and the search for the cheapest victims."""
