//! A credential's fields. One that the connector does not know is refused, since it may ask for TLS.

use noetl_connect::{Environment, guard};
use noetl_core::{Credential, Error, Result, Secret};
use noetl_options::choices;

pub(crate) const REGISTRY_USER: &str = "registry_username";
pub(crate) const REGISTRY_PASSWORD: &str = "registry_password";

pub struct Fields {
    pub name: String,
    credential: Credential,
    /// The field that a credential of plain text stands for.
    main: &'static str,
}

impl Fields {
    /// The first of `known` is the one that a credential may give as plain text.
    pub fn read(environment: &Environment, auth: &str, known: &[&'static str]) -> Result<Self> {
        let (name, credential) =
            (environment.workload_scope().text(auth)?, environment.credential(auth)?);
        let all = [known, &["hosts", REGISTRY_USER, REGISTRY_PASSWORD]].concat();
        if let Credential::Fields(fields) = &credential
            && let Some(key) = fields.keys().find(|key| !all.contains(&key.as_str()))
        {
            let hint = choices(key, known);
            return Err(Error::invalid(format!(
                "credential `{name}` has an unknown field, `{key}`; {hint}"
            )));
        }
        Ok(Self { name, credential, main: known[0] })
    }

    /// A list is given with commas between its items.
    pub fn get(&self, field: &str) -> Option<Secret> {
        match &self.credential {
            Credential::Text(text) => (field == self.main).then(|| text.clone()),
            Credential::Fields(fields) => match fields.get(field)?.as_array() {
                Some(items) => {
                    let items: Vec<_> = items.iter().filter_map(|item| item.as_str()).collect();
                    Some(Secret::new(items.join(",")))
                }
                None => self.credential.field(&[field]),
            },
        }
    }

    pub fn require(&self, field: &str) -> Result<Secret> {
        let missing = || Error::invalid(format!("credential `{}` has no `{field}`", self.name));
        self.get(field).filter(|value| !value.expose().is_empty()).ok_or_else(missing)
    }

    pub fn flag(&self, field: &str) -> Result<Option<bool>> {
        let wrong = |_| {
            Error::invalid(format!("`{field}` of credential `{}` is not true or false", self.name))
        };
        self.get(field).map(|value| value.expose().parse().map_err(wrong)).transpose()
    }

    /// Refuses a host that its `hosts` leaves out.
    pub fn check_host(&self, host: &str) -> Result<()> {
        guard::check_credential(&self.name, &self.credential, host)
    }
}
