//! What a broker's operator sees and does, through the management API.

use reqwest::Method;
use serde_json::{Value, json};

use super::World;

impl World {
    /// Whether this is RabbitMQ 3, whose quorum queues have no delivery limit by default, and take
    /// one of -1 literally.
    pub async fn is_before_4(&self) -> bool {
        self.is_before(4, 0).await
    }

    pub async fn is_before(&self, major: u32, minor: u32) -> bool {
        if self.memory.is_some() {
            return false;
        }
        // The overview fails while a node is still starting.
        let definitions = self.manage(Method::GET, "definitions/$", json!({})).await;
        let numbers = definitions["rabbit_version"].as_str().unwrap().split('.');
        numbers.take(2).map(|number| number.parse::<u32>().unwrap()).lt([major, minor])
    }

    pub async fn describe_queue(&self, queue: &str) -> Value {
        self.manage(Method::GET, &format!("queues/$/{queue}?disable_stats=true"), json!({})).await
    }

    /// Declares a durable queue with exactly these arguments, as another program would.
    pub async fn make_queue(&self, queue: &str, arguments: Value) {
        let body = json!({"durable": true, "arguments": arguments});
        self.manage(Method::PUT, &format!("queues/$/{queue}"), body).await;
    }

    pub async fn set_default_queue_type(&self, queue_type: &str) {
        self.manage(Method::PUT, "vhosts/$", json!({"default_queue_type": queue_type})).await;
    }

    pub async fn set_policy(&self, name: &str, pattern: &str, definition: Value) {
        let body = json!({"pattern": pattern, "apply-to": "queues", "definition": definition});
        self.manage(Method::PUT, &format!("policies/$/{name}"), body).await;
    }

    pub async fn set_operator_policy(&self, name: &str, pattern: &str, definition: Value) {
        let body = json!({"pattern": pattern, "apply-to": "queues", "definition": definition});
        self.manage(Method::PUT, &format!("operator-policies/$/{name}"), body).await;
    }

    /// Lets this world's login use the management API, as the least of its users.
    pub async fn allow_management(&self) {
        let body = json!({"password": super::PASSWORD, "tags": "management"});
        self.manage(Method::PUT, "users/$", body).await;
    }

    /// The management API's URL, with an administrator's login.
    pub fn administrator_url(&self) -> String {
        self.management.replace("://", "://guest:guest@")
    }

    pub async fn permit(&self, configure: &str, write: &str, read: &str) {
        let body = json!({"configure": configure, "write": write, "read": read});
        self.manage(Method::PUT, "permissions/$/$", body).await;
    }
}
