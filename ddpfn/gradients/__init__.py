"""`grad` and the ready-made steps, with the two engines that reduce gradients."""
