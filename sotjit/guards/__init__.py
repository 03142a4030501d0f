"""Sources and guards: where each external value came from, and the checks that allow reuse."""
