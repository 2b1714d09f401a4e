"""The M-step as pure mathematics. `step.MStep` applies one `update.Update` for each rule of the plan."""
