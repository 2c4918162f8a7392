//! The memory and the types of a simulated application on an endpoint.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;

use senic_messaging::{Buffer, Host};

use crate::memory::MemoryRings;

/// An application whose operations have contexts of type `C`.
pub struct SimHost<C>(PhantomData<C>);

impl<C: Clone> Host for SimHost<C> {
    type Rings = MemoryRings;
    type Buffer = HeapBuffer;
    type Context = C;
}

/// A range of bytes on the heap.
#[derive(Clone, Debug)]
pub struct HeapBuffer(Rc<RefCell<Vec<u8>>>, std::ops::Range<usize>);

impl HeapBuffer {
    pub fn new(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        Self(Rc::new(bytes.into()), 0..len)
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.0.borrow()[self.1.clone()].to_vec()
    }
}

impl Buffer for HeapBuffer {
    fn size(&self) -> usize {
        self.1.len()
    }

    fn part(&self, at: usize, len: usize) -> Self {
        assert!(at + len <= self.size());
        Self(self.0.clone(), self.1.start + at..self.1.start + at + len)
    }

    fn read(&self, at: usize, len: usize, mut each: impl FnMut(&[u8])) {
        each(&self.0.borrow()[self.part(at, len).1]);
    }

    fn write(&self, at: usize, len: usize, mut each: impl FnMut(&mut [u8])) {
        each(&mut self.0.borrow_mut()[self.part(at, len).1]);
    }
}
