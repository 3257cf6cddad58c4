//! What tower expects of every middleware, written once.

/// For `struct $service<S> { inner: S, layer: $layer }`: the `Layer` impl and tower's accessors.
macro_rules! layer_and_accessors {
    ($layer:ident $(<$($param:ident),+>)?, $service:ident) => {
        impl<S $($(, $param)+)?> tower::Layer<S> for $layer $(<$($param),+>)?
        where
            Self: Clone,
        {
            type Service = $service<S $($(, $param)+)?>;

            fn layer(&self, inner: S) -> Self::Service {
                $service { inner, layer: self.clone() }
            }
        }

        crate::accessors::accessors!($service $(<$($param),+>)?);
    };
}

macro_rules! accessors {
    ($service:ident $(<$($param:ident),+>)?) => {
        impl<S $($(, $param)+)?> $service<S $($(, $param)+)?> {
            /// The inner service.
            pub fn get_ref(&self) -> &S {
                &self.inner
            }

            /// The inner service, mutably.
            pub fn get_mut(&mut self) -> &mut S {
                &mut self.inner
            }

            /// Takes the inner service out.
            pub fn into_inner(self) -> S {
                self.inner
            }
        }
    };
}

/// `Debug` for a type that holds closures or futures.
macro_rules! opaque_debug {
    ($name:ident $(<$($param:ident),+>)?) => {
        impl $(<$($param),+>)? std::fmt::Debug for $name $(<$($param),+>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

/// `Deref` and `DerefMut` for `struct $name<T>(pub T)`.
macro_rules! deref_to_inner {
    ($name:ident) => {
        impl<T> std::ops::Deref for $name<T> {
            type Target = T;

            fn deref(&self) -> &T {
                &self.0
            }
        }

        impl<T> std::ops::DerefMut for $name<T> {
            fn deref_mut(&mut self) -> &mut T {
                &mut self.0
            }
        }
    };
}

pub(crate) use {accessors, deref_to_inner, layer_and_accessors, opaque_debug};
