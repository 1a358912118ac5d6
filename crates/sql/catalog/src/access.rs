//! Who may do what. A *role* is given by its name, and the administrator has none.

use std::collections::BTreeSet;

use noetl_core::{Error, Result};
use noetl_pb::{CatalogObject, ObjectKind, Role};

use crate::{Catalog, PUBLIC, describe};

/// The schema that holds the roles. No playbook's name has a dot.
pub const ROLES: &str = ".roles";
/// Whoever knows the API token.
pub const ADMINISTRATOR: &str = "";
/// A grant to this is one to every role.
pub const EVERYONE: &str = "public";

impl Catalog {
    pub fn role(&self, name: &str) -> Option<&Role> {
        self.in_schema(ROLES, name)?.role.as_ref()
    }

    /// What a role logs in with. It is empty for one that cannot.
    pub fn verifier(&self, name: &str) -> Option<&str> {
        self.role(name).map(|role| if role.can_log_in { role.verifier.as_str() } else { "" })
    }

    pub fn is_superuser(&self, role: &str) -> bool {
        role == ADMINISTRATOR || self.role(role).is_some_and(|role| role.is_superuser)
    }

    /// The role that owns an object. What no role made is the administrator's.
    pub fn owner<'a>(&self, object: &'a CatalogObject) -> &'a str {
        if self.role(&object.owner).is_some() { &object.owner } else { ADMINISTRATOR }
    }

    /// A role, and all whose privileges it has. One that was dropped has none.
    pub fn memberships<'a>(&'a self, role: &'a str) -> BTreeSet<&'a str> {
        let (mut found, mut pending) = (BTreeSet::new(), vec![role]);
        while let Some(name) = pending.pop() {
            if let Some(role) = self.role(name)
                && found.insert(name)
            {
                found.insert(EVERYONE);
                pending.extend(role.member_of.iter().map(String::as_str));
            }
        }
        found
    }

    pub fn owns(&self, role: &str, object: &CatalogObject) -> bool {
        self.is_superuser(role)
            || object.owner != EVERYONE && self.memberships(role).contains(object.owner.as_str())
    }

    /// Whatever the object's schema allows.
    pub fn has_privilege(&self, role: &str, object: &CatalogObject, privilege: &str) -> bool {
        if self.owns(role, object) {
            return true;
        }
        let roles = self.memberships(role);
        let is_open = match object.kind() {
            ObjectKind::Schema => object.name == PUBLIC && privilege == "USAGE",
            kind => kind == ObjectKind::Function,
        };
        let mut grants = object.grants.iter().filter(|grant| grant.privilege == privilege);
        is_open && !roles.is_empty() || grants.any(|grant| roles.contains(grant.role.as_str()))
    }

    /// Refuses a role that lacks a privilege on an object, or `USAGE` on its schema.
    pub fn check_privilege(
        &self,
        role: &str,
        object: &CatalogObject,
        privilege: &str,
    ) -> Result<()> {
        if role == ADMINISTRATOR {
            return Ok(());
        }
        let schema = self.schema(self.name_of(object).0).map(|schema| (schema, "USAGE"));
        match schema
            .into_iter()
            .chain([(object, privilege)])
            .find(|(on, what)| !self.has_privilege(role, on, what))
        {
            Some((on, what)) => Err(denied(format!(
                "permission denied for {}: \"{role}\" lacks {what}",
                describe(on)
            ))),
            None => Ok(()),
        }
    }

    pub fn check_owner(&self, role: &str, object: &CatalogObject) -> Result<()> {
        if self.owns(role, object) {
            Ok(())
        } else {
            Err(denied(format!("must be owner of {}", describe(object))))
        }
    }

    /// `action` follows "only the administrator may".
    pub fn check_superuser(&self, role: &str, action: &str) -> Result<()> {
        if self.is_superuser(role) {
            return Ok(());
        }
        Err(denied(format!("permission denied: only the administrator may {action}")))
    }

    pub fn check_credential(&self, role: &str, credential: &str) -> Result<()> {
        let has = |name: &str| {
            self.role(name).is_some_and(|role| role.credentials.iter().any(|own| own == credential))
        };
        if self.is_superuser(role) || self.memberships(role).into_iter().any(has) {
            return Ok(());
        }
        Err(denied(format!(
            "permission denied for credential \"{credential}\": \"{role}\" lacks USAGE"
        )))
    }
}

fn denied(message: String) -> Error {
    Error::denied(message).with_sqlstate("42501")
}
