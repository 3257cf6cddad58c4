//! Where the command works, and its connection to there.

use std::{sync::OnceLock, time::Duration};

use tower_rabbitmq::{Broker, Settings, Shutdown, inspect::Login};

use crate::{
    args::Places,
    doctor::Doctor,
    failed::{Exit, Failed, Result},
};

/// It is not `Debug`, since its URLs may hold passwords.
#[derive(Clone)]
pub(crate) struct Site {
    pub(crate) settings: Settings,
    pub(crate) management: Option<String>,
    pub(crate) database: Option<String>,
    /// Whether the broker was named by a flag, and its management API was not.
    is_management_inherited: bool,
}

pub(crate) struct Session {
    pub(crate) broker: Broker,
    pub(crate) site: Site,
    doctor: OnceLock<Result<Doctor>>,
    /// Tells the person what was left out, or where else to look.
    pub(crate) note: Box<dyn Fn(&str) + Send + Sync>,
}

impl Site {
    pub(crate) fn named_by(Places { url, management, database }: Places) -> Result<Self> {
        let settings = url.as_deref().into_iter().fold(Settings::from_env()?, Settings::with_url);
        let is_management_inherited = url.is_some() && management.is_none();
        let management = management.or_else(|| settings.management_url().map(str::to_owned));
        let [management, database] = [management, database]
            .map(|url| Some(url?.trim().to_owned()).filter(|it| !it.is_empty()));
        Ok(Self { settings, management, database, is_management_inherited })
    }

    /// One that takes nothing from the environment.
    pub(crate) fn only(url: &str) -> Self {
        Self {
            settings: Settings::default().with_url(url),
            management: None,
            database: None,
            is_management_inherited: false,
        }
    }

    /// The broker's hosts, and the virtual host.
    pub(crate) fn place(&self) -> Result<(String, String)> {
        let login = Login::of(&self.settings)?;
        Ok((login.hosts.join(", "), login.virtual_host))
    }

    pub(crate) async fn connect(
        &self,
        shutdown: &Shutdown,
        note: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<Session> {
        let builder = self.settings.broker().name("tower-rabbitmq");
        let broker = builder
            .startup_wait(Duration::ZERO)
            .login_wait(Duration::ZERO)
            .connect(shutdown)
            .await?;
        Ok(self.session(broker, note))
    }

    pub(crate) fn session(
        &self,
        broker: Broker,
        note: impl Fn(&str) + Send + Sync + 'static,
    ) -> Session {
        Session { broker, site: self.clone(), doctor: OnceLock::new(), note: Box::new(note) }
    }

    pub(crate) fn doctor(&self) -> Result<Doctor> {
        let doctor = Doctor::new(&self.settings, self.management.as_deref())?;
        if self.is_management_inherited && doctor.manages_another_host() {
            return Err(Failed::bad_input(
                "RABBITMQ_MANAGEMENT_URL names another host than --url does; pass --management too, or --management '' for none",
            ));
        }
        Ok(doctor)
    }
}

impl Session {
    pub(crate) fn doctor(&self) -> Result<&Doctor> {
        self.doctor.get_or_init(|| self.site.doctor()).as_ref().map_err(Failed::clone)
    }

    pub(crate) async fn unless_interrupted<T, E: Into<Failed>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T> {
        tokio::select! {
            result = work => result.map_err(Into::into),
            () = self.broker.shutdown().draining() => Err(Failed(Exit::Interrupted, "interrupted".to_owned())),
        }
    }
}
