//! Signing in, TLS, and the forms of a credential.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
};

use super::{RUN, Setup};

const PLAYBOOK: &str = "
- step: who
  kind: source
  tool:
    kind: postgres
    query: SELECT current_user::text AS name, ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()
- {step: me, kind: table, upstream: who}";

/// Users with the password `p@ss w:rd`, one for each method, and a certificate for `localhost`.
fn secured() -> Setup {
    let users = "CREATE USER scram PASSWORD 'p@ss w:rd'; SET password_encryption = md5;
        CREATE USER old PASSWORD 'p@ss w:rd'; CREATE USER plain PASSWORD 'p@ss w:rd';
        ALTER SYSTEM SET ssl = on";
    let setup = Setup::new(users, PLAYBOOK);
    let dir = setup.postgres.data_dir();
    let rules =
        [("postgres", "trust"), ("scram", "scram-sha-256"), ("old", "md5"), ("plain", "password")];
    let rules = rules.map(|(user, method)| format!("host all {user} 127.0.0.1/32 {method}\n"));
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());
    let files = [
        ("pg_hba.conf", rules.concat()),
        ("server.crt", ours.cert.pem()),
        ("server.key", ours.signing_key.serialize_pem()),
    ];
    for (name, contents) in files {
        fs::write(dir.join(name), contents).unwrap();
        fs::set_permissions(dir.join(name), fs::Permissions::from_mode(0o600)).unwrap();
        chown(dir.join(name), Some(dir.metadata().unwrap().uid()), None).unwrap();
    }
    setup.postgres.restart();
    setup.noetl.write("ours.pem", ours.cert.pem());
    setup.noetl.write("other.pem", other.cert.pem());
    setup
}

#[test]
fn credentials_sign_in_or_are_refused_without_showing_the_password() {
    let mut setup = secured();
    let port = setup.postgres.port();
    let url = |host: &str, options: &str| {
        format!("postgres://scram:p%40ss%20w%3Ard@{host}:{port}/postgres?{options}")
    };
    let json = |hosts: &str| {
        format!(
            r#"{{"db_host": "127.0.0.1", "db_port": {port}, "db_user": "old", "db_name": "postgres",
                "db_password": "p@ss w:rd", "hosts": ["{hosts}"]}}"#
        )
    };
    let pairs = format!(
        "host=127.0.0.1 port={port} dbname=postgres user=plain password='p@ss w:rd' sslmode=disable"
    );
    let cases = [
        (url("localhost", "sslmode=verify-full&sslrootcert=ours.pem"), Ok("scram,t")),
        (url("127.0.0.1", "sslmode=verify-ca&sslrootcert=ours.pem"), Ok("scram,t")),
        (json("127.0.0.1"), Ok("old,t")),
        (pairs, Ok("plain,f")),
        (url("127.0.0.1", "sslmode=verify-full&sslrootcert=ours.pem"), Err("certificate")),
        (url("localhost", "sslmode=verify-ca&sslrootcert=other.pem"), Err("certificate")),
        (url("127.0.0.1", "").replace("w%3Ard", "wrong"), Err("password authentication failed")),
        (url("localhost", "channel_binding=require"), Ok("scram,t")),
        (url("127.0.0.1:1,localhost", "ssl=true"), Ok("scram,t")),
        (url("localhost", "channel_binding=require&sslmode=disable"), Err("channel_binding")),
        (url("localhost", "sslcrl=revoked.pem"), Err("sslcrl")),
        (url("127.0.0.1", "").replace("postgres:", "mysql:"), Err("not a URL")),
        (json("localhost"), Err("does not list `127.0.0.1`")),
    ];
    for (credential, expected) in cases {
        setup.noetl.set("NOETL_CREDENTIAL_POSTGRES", &credential);
        let run = setup.noetl.try_cli(&[RUN, &["--print", "me", "--format", "csv"]].concat());
        let holds = match expected {
            Ok(row) => run.stdout.lines().nth(1).is_some_and(|line| line.starts_with(row)),
            Err(cause) => run.code == 1 && run.stderr.contains(cause),
        };
        assert!(
            holds && !run.stderr.contains("p@ss") && !run.stderr.contains("p%40ss"),
            "{credential}: {run:?}"
        );
    }
}
