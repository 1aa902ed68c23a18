//! Where the broker is, and how to log in. The variables are those of the `nats` command.

use async_nats::{ConnectOptions, ServerAddr};
use blitz::{Code, Context, Error, Result};

const PREFIX: &str = "NATS_";

pub struct Address {
    pub(crate) servers: Vec<ServerAddr>,
    variables: Context,
}

fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidInput
        .error(message, "Set NATS_URL to nats://HOST:PORT or tls://HOST:PORT. The manual's Fleet page has the rest.")
}

impl Address {
    /// Takes its variables out of `context`, so that no daemon is sent them. There is no default, since any local user
    /// could listen on that.
    pub fn take_from(context: &mut Context) -> Result<Self> {
        let (own, others) =
            std::mem::take(&mut context.env).into_iter().partition(|(name, _)| name.starts_with(PREFIX));
        context.env = others;
        let mut address = Self { servers: Vec::new(), variables: Context { env: own, ..Context::default() } };
        let urls = address.variable("URL").ok_or_else(|| invalid("no broker is named"))?;
        let parse = |url: &str| url.trim().parse().map_err(|_| invalid("NATS_URL is not a list of NATS addresses"));
        address.servers = urls.split(',').map(parse).collect::<Result<_>>()?;
        Ok(address)
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.variables.env.get(&format!("{PREFIX}{name}")).map(ToString::to_string).filter(|value| !value.is_empty())
    }

    fn file(&self, name: &str) -> Result<Option<String>> {
        let unreadable = |error| invalid(format!("could not read the file in {PREFIX}{name}: {error}"));
        self.variable(name).map(|path| std::fs::read_to_string(path).map_err(unreadable)).transpose()
    }

    pub(crate) fn options(&self) -> Result<ConnectOptions> {
        let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let in_url = |part: fn(&ServerAddr) -> Option<&str>| self.servers.iter().find_map(part).map(decoded);
        let user = in_url(ServerAddr::username).or(self.variable("USER"));
        let mut options = match (user, in_url(ServerAddr::password).or(self.variable("PASSWORD"))) {
            (Some(user), Some(password)) => ConnectOptions::with_user_and_password(user, password),
            (token, _) => self.variable("TOKEN").or(token).map_or_else(ConnectOptions::new, ConnectOptions::with_token),
        };
        if let Some(text) = self.file("CREDS")? {
            options = options.credentials(&text).map_err(|error| invalid(format!("{PREFIX}CREDS: {error}")))?;
        }
        if let Some(seed) = self.file("NKEY")? {
            options = options.nkey(seed.trim().into());
        }
        if let Some(path) = self.file("CA")?.and(self.variable("CA")) {
            options = options.add_root_certificates(path.into()).require_tls(true);
        }
        match (self.variable("CERT"), self.variable("KEY")) {
            (Some(certificate), Some(key)) => {
                Ok(options.add_client_certificate(certificate.into(), key.into()).require_tls(true))
            }
            (None, None) => Ok(options),
            _ => Err(invalid("NATS_CERT and NATS_KEY go together")),
        }
    }
}

/// Without any login.
impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(
            &Vec::from_iter(self.servers.iter().map(|each| format!("{}:{}", each.host(), each.port()))).join(", "),
        )
    }
}
