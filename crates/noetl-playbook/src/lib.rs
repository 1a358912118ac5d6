//! YAML to a validated graph of steps; templates; JSON Schema.
