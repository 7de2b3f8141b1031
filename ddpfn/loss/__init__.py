"""What a loss is made of: its terms, their counts, and the plan for splitting it."""
