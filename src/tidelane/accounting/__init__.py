"""Usage into cost, budgets and right-sizing. Sums are exact: nothing is rounded until the end."""
