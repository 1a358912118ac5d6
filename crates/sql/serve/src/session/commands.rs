//! The statements that concern only the session: settings and transaction blocks.

use noetl_core::{Error, Result};

use super::{Outcome, Session};
use crate::{
    query::Rows,
    sql::{Modes, SessionCommand},
    variables::{
        DEFAULT_ISOLATION, DEFAULT_READ_ONLY, ISOLATION, Isolation, READ_ONLY, Variables, boolean,
        values_of,
    },
};

impl Session {
    pub(super) fn show(&self, name: &str) -> Result<Rows> {
        if name == "all" {
            let (names, values) = self.variables.all().into_iter().unzip();
            return Ok(Rows::of_text([("name", names), ("setting", values)]).tagged("SHOW"));
        }
        Ok(Rows::of_text([(name, vec![self.variables.get(name)?])]).tagged("SHOW"))
    }

    pub(super) async fn run_command(&mut self, command: &SessionCommand) -> Result<Outcome> {
        use SessionCommand as Command;
        if !matches!(command, Command::Commit | Command::Rollback | Command::RollbackTo(_)) {
            self.check_not_failed()?;
        }
        let tag = match command {
            Command::Show(name) => return self.show(name).map(Outcome::Rows),
            Command::Set { name, values, local } => {
                self.set(name, values, *local).map(|()| "SET")?
            }
            Command::Reset(Some(name)) => self.set(name, &[], false).map(|()| "RESET")?,
            Command::Reset(None) => self.reset_all().map(|()| "RESET")?,
            Command::DiscardAll => {
                self.discard_temporary("DISCARD ALL").await?;
                self.release_locks(|hold| hold.count = 0).await;
                self.cursors = Default::default();
                self.variables = self.initial.clone();
                "DISCARD ALL"
            }
            Command::DiscardTemporary => {
                self.discard_temporary("DISCARD TEMP").await.map(|()| "DISCARD TEMP")?
            }
            Command::Begin(modes) => {
                self.begin();
                self.set_modes(modes).map(|()| "BEGIN")?
            }
            Command::SetTransaction(modes) => self.set_modes(modes).map(|()| "SET")?,
            Command::SetCharacteristics(Modes { read_only, isolation }) => {
                let read_only = read_only.map(|on| (DEFAULT_READ_ONLY, on.to_string()));
                let mut given = read_only
                    .into_iter()
                    .chain(isolation.map(|level| (DEFAULT_ISOLATION, level.name().into())));
                given
                    .try_for_each(|(name, value)| self.set(name, &[value], false))
                    .map(|()| "SET")?
            }
            Command::Commit | Command::Rollback => {
                if self.transaction.is_none() {
                    self.warnings.push("there is no transaction in progress".into());
                }
                match *command == Command::Commit && self.check_not_failed().is_ok() {
                    true => self.commit().await.map(|()| "COMMIT")?,
                    false => self.roll_back().await.map(|()| "ROLLBACK")?,
                }
            }
            Command::Savepoint(name) => self.savepoint(name).map(|()| "SAVEPOINT")?,
            Command::Release(name) => self.release(name).map(|()| "RELEASE")?,
            Command::RollbackTo(name) => self.roll_back_to(name).await.map(|()| "ROLLBACK")?,
            Command::Deallocate(name) => {
                self.cursors.deallocate(name.as_deref());
                if name.is_some() { "DEALLOCATE" } else { "DEALLOCATE ALL" }
            }
            Command::NoOp(tag) => tag,
        };
        Ok(Outcome::Done(tag.into()))
    }

    async fn discard_temporary(&mut self, command: &str) -> Result<()> {
        self.commit_implicit().await?;
        if self.transaction.is_some() {
            return Err(Error::invalid(format!("{command} cannot run inside a transaction block"))
                .with_sqlstate("25001"));
        }
        self.drop_temporary().await
    }

    fn reset_all(&mut self) -> Result<()> {
        let initial = self.initial.clone();
        self.change(false, |variables| {
            let kept = std::mem::replace(variables, initial.clone());
            (variables.transaction_read_only, variables.transaction_isolation) =
                (kept.transaction_read_only, kept.transaction_isolation);
            variables.role = kept.role;
            Ok(())
        })
    }

    /// Changes the settings for the rest of the session, or if `local` of the transaction.
    fn change<T>(
        &mut self,
        local: bool,
        change: impl Fn(&mut Variables) -> Result<T>,
    ) -> Result<T> {
        let changed = change(&mut self.variables)?;
        if let Some(transaction) = self.transaction.as_mut().filter(|_| !local) {
            change(&mut transaction.lasting)?;
        }
        Ok(changed)
    }

    /// Applies the calls of `set_config` in the last statement.
    pub(crate) fn apply_effects(&mut self) -> Result<()> {
        let settings = std::mem::take(&mut self.variables.effects.lock().settings);
        settings
            .into_iter()
            .try_for_each(|(name, value, local)| self.set(&name, &values_of(&name, &value), local))
    }

    /// With no values, a setting goes back to what it was when the session began.
    fn set(&mut self, name: &str, values: &[String], local: bool) -> Result<()> {
        let value = (!values.is_empty()).then(|| values.join(", "));
        match name {
            READ_ONLY => {
                return self.set_read_only(
                    value.map_or(Ok(self.variables.default_read_only), |on| boolean(name, &on))?,
                );
            }
            ISOLATION => {
                return self.set_isolation(
                    value.map_or(Ok(self.variables.default_isolation), |level| {
                        Isolation::named(&level)
                    })?,
                );
            }
            _ if local && self.transaction.is_none() => {
                self.warnings.push("SET LOCAL can only be used in transaction blocks".into());
                return Ok(());
            }
            "role" => return self.set_role(value.filter(|role| role != "none"), local),
            _ => {}
        }
        let values = if values.is_empty() { &self.initial.given(name) } else { values };
        let notice = self.change(local, |variables| variables.set(name, values))?;
        self.notices.extend(notice);
        Ok(())
    }

    fn set_role(&mut self, name: Option<String>, local: bool) -> Result<()> {
        let (catalog, login) = (self.scope()?.catalog.objects.clone(), &self.variables.login_role);
        let role = match name.filter(|name| *name != self.variables.user) {
            None => login.clone(),
            Some(name) if catalog.role(&name).is_none() => {
                return Err(Error::invalid(format!("role \"{name}\" does not exist"))
                    .with_sqlstate("22023"));
            }
            Some(name) if catalog.memberships(login).contains(name.as_str()) => name,
            Some(name) => {
                catalog.check_superuser(login, &format!("become \"{name}\"")).map(|()| name)?
            }
        };
        self.change(local, |variables| {
            variables.role.clone_from(&role);
            Ok(())
        })
    }

    fn set_modes(&mut self, modes: &Modes) -> Result<()> {
        modes.isolation.map(|level| self.set_isolation(level)).transpose()?;
        modes.read_only.map(|read_only| self.set_read_only(read_only)).transpose().map(drop)
    }

    fn set_isolation(&mut self, level: Isolation) -> Result<()> {
        if self.transaction.as_ref().is_some_and(|own| own.has_started())
            && level != self.variables.isolation()
        {
            let message = "the isolation level can be set only before the first query or savepoint";
            return Err(Error::invalid(message).with_sqlstate("25001"));
        }
        self.variables.transaction_isolation = Some(level);
        Ok(())
    }

    /// Sets the access mode of the transaction block, or outside one of the current request.
    fn set_read_only(&mut self, read_only: bool) -> Result<()> {
        match &self.transaction {
            Some(own) if own.has_started() && self.variables.is_read_only() && !read_only => {
                let message = "a read-only transaction can become read-write only before its first query or savepoint";
                return Err(Error::invalid(message).with_sqlstate("25001"));
            }
            Some(own) if !own.is_implicit => {}
            _ => self.warnings.push(format!(
                "outside BEGIN, the access mode lasts only for this request; set {DEFAULT_READ_ONLY} for the session"
            )),
        }
        self.variables.transaction_read_only = Some(read_only);
        Ok(())
    }
}
