//! The connector contract; file, bucket and HTTP connectors.
