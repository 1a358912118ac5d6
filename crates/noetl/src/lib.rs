//! The command line, which embeds the three roles.
