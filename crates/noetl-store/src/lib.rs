//! Result refs, the router, the eight tiers, scopes and migration.
