//! Tests of whole processes, which use NoETL only as its users can.
