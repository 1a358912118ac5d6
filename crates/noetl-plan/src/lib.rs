//! SQL to stream plans, through DataFusion.
