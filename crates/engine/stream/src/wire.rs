//! Changes as bytes, for change logs and for exchanges between workers: one Arrow IPC batch, with
//! the weights in a last column when they are not all +1.

use std::sync::Arc;

use arrow::{
    array::{AsArray, Int64Array},
    datatypes::{DataType, Field, Int64Type, Schema},
};
use bytes::Bytes;
use noetl_core::{Error, Result};
use noetl_pb::{EdgeBarrier, ExchangeMessage, exchange_message};
use noetl_types::ipc;

use crate::{Change, Frontier, Message};

const WEIGHT: &str = "_weight";

impl Change {
    pub fn encode(&self) -> Result<Bytes> {
        let mut columns = self.columns.clone();
        let mut fields: Vec<Field> =
            columns.iter().map(|column| Field::new("", column.data_type().clone(), true)).collect();
        if let Some(weights) = &self.weights {
            fields.push(Field::new(WEIGHT, DataType::Int64, false));
            columns.push(Arc::new(Int64Array::new(weights.clone(), None)));
        }
        ipc::encode(&Self::inserts(columns, self.rows).to_batch(&Arc::new(Schema::new(fields)))?)
    }

    pub fn decode(bytes: Bytes) -> Result<Self> {
        let (schema, mut columns, rows) = ipc::decode(bytes)?.into_parts();
        let weighted = schema.fields().last().is_some_and(|field| field.name() == WEIGHT);
        let weights = columns
            .pop_if(|_| weighted)
            .map(|column| {
                let weights = column.as_primitive_opt::<Int64Type>().map(|w| w.values().clone());
                weights.ok_or_else(|| Error::corrupt("the weights of a change are not integers"))
            })
            .transpose()?;
        Ok(Self { columns, rows, weights })
    }
}

impl Message {
    pub fn to_wire(&self) -> Result<ExchangeMessage> {
        let message = match self {
            Self::Change(change) => exchange_message::Message::Change(change.encode()?),
            Self::Barrier(barrier, frontier) => exchange_message::Message::Barrier(EdgeBarrier {
                barrier: Some(barrier.as_ref().clone()),
                complete: frontier.complete,
                faulty: frontier.faulty,
                any_rows: frontier.any_rows,
                backfilling: frontier.backfilling,
                watermark: Some(frontier.watermark),
                slowest_time: Some(frontier.slowest_time),
                continued_read: frontier.continued_read,
            }),
        };
        Ok(ExchangeMessage { message: Some(message), edge: 0 })
    }

    pub fn from_wire(wire: ExchangeMessage) -> Result<Self> {
        match wire.message {
            Some(exchange_message::Message::Change(bytes)) => {
                Change::decode(bytes).map(Self::Change)
            }
            Some(exchange_message::Message::Barrier(EdgeBarrier {
                barrier: Some(barrier),
                complete,
                faulty,
                any_rows,
                backfilling,
                watermark,
                slowest_time,
                continued_read,
            })) => Ok(Self::Barrier(
                Arc::new(barrier),
                Frontier {
                    complete,
                    faulty,
                    any_rows,
                    watermark: watermark.unwrap_or(i64::MIN),
                    slowest_time: slowest_time.unwrap_or(i64::MAX),
                    continued_read,
                    backfilling,
                },
            )),
            _ => Err(Error::invalid("an exchange carries only changes and barriers once open")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_with_no_columns_keep_their_count_and_weights() {
        for weights in [vec![1, 1, 1], vec![-1, 5]] {
            let sent = Change::weighted(Vec::new(), weights);
            let received = Change::decode(sent.encode().unwrap()).unwrap();
            assert_eq!((received.rows, received.weights), (sent.rows, sent.weights));
            assert!(received.columns.is_empty());
        }
    }
}
