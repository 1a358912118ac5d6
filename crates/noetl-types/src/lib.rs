//! PostgreSQL's types on Arrow, and their text and binary forms.
