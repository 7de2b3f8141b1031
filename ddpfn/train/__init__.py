"""`grad`, `train_step` and `eval_step`: the state, a plan and a pass, put together."""
