//! The PostgreSQL source, change capture and sink.
